"""`stepdeck recipes`: list the bundled recipes, or print one."""

from typing import Annotated

import typer

from console.commands.common.flags import JsonFlag
from console.commands.common.output import data_out, print_json, print_table
from engine_bridge.support.files import read_text
from recipes.load.schema.loading import bundled_recipes, load_recipe, recipe_path


def command(
    name: Annotated[
        str | None, typer.Argument(help="Print this recipe, to copy and edit.", show_default=False)
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the bundled recipes, or print one."""
    if name and as_json:
        print_json(load_recipe(name).dump())
    elif name:
        load_recipe(name)
        data_out().write(read_text(recipe_path(name)))
    else:
        rows = [
            {
                "name": recipe.name,
                "description": recipe.description,
                "arms": list(recipe.arms),
                "cells": [cell.name for cell in recipe.cells],
            }
            for recipe in bundled_recipes()
        ]
        if as_json:
            print_json(rows)
        else:
            print_table(["recipe", "asks"], [(r["name"], r["description"]) for r in rows])
