"""What `tune` and `capacity` both start from: a simulator of the engine, and the search in it."""

import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from engine_bridge.protocol.boot import without_secrets
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Ceilings, Policy, spell_assignments
from engine_bridge.scheduling.pacing.registry import decode_priorities
from engine_bridge.simulator.cost import CostModel
from engine_bridge.simulator.vllm_memory import graph_tokens
from recipes.kinds.tuning.costing import cost_model
from recipes.kinds.tuning.engine import TunedEngine
from recipes.kinds.tuning.goals import gap_limit_ms, goal_metrics
from recipes.kinds.tuning.launch import stepdeck_launch, vllm_launch
from recipes.kinds.tuning.prediction import Prediction, Predictor
from recipes.kinds.tuning.rates import Rates
from recipes.kinds.tuning.scoring import LoadScorer, RateScorer, Scorer
from recipes.kinds.tuning.search import Search
from recipes.kinds.tuning.space import Space, change_between
from recipes.kinds.tuning.target import plug_in_keys
from recipes.kinds.tuning.traffic import Traffic
from recipes.load.schema import Cell, InjectCell, TraceCell
from recipes.results.tuning import Goal, Launch
from recipes.runner.loads import Loads
from storage.history import History

_FEWEST_REQUESTS = 8  # no cell is cut to fewer
_SAMPLE_ROOM_GAIN = 0.15
_SHRINKS = 4
# The most effort in a trial of each cell. A search of rates stops most of its trials early.
_LOAD_EFFORT, _RATE_EFFORT = 20_000, 100_000
_EFFORT = {"steps": 1, "output_tokens": 0.1, "prompt_tokens": 0.01}  # by what each costs
_USUAL_POLICIES = 90  # for the progress bar
_OVERLAP_WORTH = 0.03  # async scheduling is tried if host time is this share of a decode step
_ESTIMATED_TOKENS = 4096  # `admission = "estimate"` holds no more for any request

# Simulates some traffic. Gives each cell's prediction, and how many times too large it is.
Measure = Callable[[Traffic], tuple[list[Prediction], float]]


class Study:
    def __init__(
        self,
        traffic: Traffic,
        goal: Goal,
        engine: TunedEngine,
        history: History,
        cost: CostModel | None = None,
        proving: bool = False,
    ) -> None:
        self.goal = goal
        self.engine = engine
        self.notes = list(traffic.notes)
        self.cost, self.calibration = cost_model(traffic, engine, history, cost, proving)
        self.current = engine.found.merged(traffic.recipe.policy)  # known once the engine starts
        options = self._simulated_options()
        loads = Loads(options.max_model_len or self.cost.max_model_len, history)
        self.predictor = Predictor(
            self.cost,
            options,
            loads,
            traffic.recipe.seed,
            self._announce,
            goal_metrics(goal),
            limits=goal.limits,
        )
        self.has_sessions = False
        self._expected: tuple[float, float] | None = (
            None  # the effort at a topic's start, and its own
        )
        self._topic = "Simulating"
        self._search: Search | None = None  # the one under way
        self._rates: dict[tuple[str, int, float], Rates] = {}
        overasks = False
        for cell in traffic.cells:
            load = loads.of(cell, traffic.recipe.seed)
            self.notes += filter(None, [load.reading, *(f"{cell.name}: {n}" for n in load.notes)])
            self.has_sessions |= load.requests > len(load.conversations)
            overasks = overasks or any(
                spec.output_tokens != spec.max_tokens or spec.max_tokens > _ESTIMATED_TOKENS
                for each in load.conversations
                for spec in each.turns
            )
        ceilings = self._with_installed_rules(engine.ceilings)
        if estimate := self.cost.estimate:
            self.notes[:0] = estimate.notices
            sizes = ("max_chunk", "max_seats")
            ceilings = ceilings.model_copy(
                update={key: min(getattr(ceilings, key), getattr(estimate, key)) for key in sizes}
            )
        self.space = Space(
            ceilings=ceilings,
            try_overlap=self._hides_host_time(),
            try_admission=overasks
            or (self.current.admission == "estimate" and not engine.simulate),
            fixed_keys=engine.fixed_keys,
            gap_limit_ms=gap_limit_ms(goal),
        )

    def _with_installed_rules(self, ceilings: Ceilings) -> Ceilings:
        """The ceilings without the pacing plug-ins that only the server has, which cannot be
        simulated."""
        installed = decode_priorities()
        missing = [name for name in ceilings.decode_priorities if name not in installed]
        if (in_force := self.current.decode_priority) in missing:
            raise BadInput(
                f"the engine runs decode_priority {in_force}, whose plug-in is not installed here; "
                "install it to simulate that engine, or give --decode-priority off"
            )
        if missing:
            self.notes.append(
                f"the search leaves out decode_priority {', '.join(missing)}, "
                "which only the server has installed"
            )
        usable = tuple(name for name in ceilings.decode_priorities if name in installed)
        return ceilings.model_copy(update={"decode_priorities": usable})

    def note_extrapolation(self, subject: str, predictions: Iterable[Prediction]) -> None:
        """Add a note on the first prediction that lies outside the cost model's fitted range."""
        if beyond := next(filter(None, (each.extrapolation for each in predictions)), None):
            self.notes.append(f"the figures for {subject} rest on extrapolation: {beyond}")

    def _simulated_options(self) -> EngineOptions:
        engine = self.engine
        if engine.simulate:
            return engine.options
        if engine.options.lockstep:
            self.notes.append("the search simulates the lockstep replicas as independent ones")
        if engine.options.scheduler_cls:
            self.notes.append("the search simulates the built-in scheduler, not the engine's own")
        # A vLLM's drafts are known only from its steps.
        seen = self.calibration.draft_tokens if self.calibration else 0
        drafts = engine.options.draft_tokens or seen
        if drafts and self.cost.draft_acceptance is None:
            self.notes.append("the search has no drafts: its cost model has no draft_acceptance")
            drafts = 0
        return EngineOptions(
            replicas=len(engine.status.replicas) if engine.status else engine.options.replicas,
            draft_tokens=drafts,
        )

    def _hides_host_time(self) -> bool:
        cost, status = self.cost, self.engine.status
        # On a CPU the step has every core, so there is none left to hide the host's time on.
        on_cpu = status is not None and status.device == "cpu"
        return cost.gap_ms > _OVERLAP_WORTH * (cost.base_ms + cost.decode_ms) and not on_cpu

    def begin(self, topic: str, requests: int = 0) -> None:
        """`requests` is about how many the topic will simulate, for the progress bar."""
        self._topic, self._search = topic, None
        self._expected = (self.predictor.effort.requests, requests) if requests else None
        self._announce()

    def _announce(self) -> None:
        tried = len(self._search.tried) if self._search else 0
        part = tried / _USUAL_POLICIES
        if self._expected:
            before, expected = self._expected
            part = math.tanh((self.predictor.effort.requests - before) / expected)  # never full
        self.engine.progress.announce(self._topic, part, f"{tried} policies" if tried else "")

    def rates(self, cell: Cell, slowdown: float = 0.0) -> Rates:
        key = cell.model_dump_json(), self.predictor.options.replicas, slowdown
        if key not in self._rates:
            self._rates[key] = Rates(self.predictor, cell, self.goal, slowdown)
        return self._rates[key]

    def search_load(self, traffic: Traffic, slowdown: float) -> Search:
        """Search for the best policy on the traffic as it is."""
        scorer = LoadScorer(self.goal, traffic.cells, self.current, self.predictor, slowdown)
        return self._run(scorer, "Searching")

    def search_rate(self, traffic: Traffic, slowdown: float = 0.0) -> Search:
        """Search for the policy that sustains the highest rate of this traffic."""
        rates = [self.rates(cell, slowdown) for cell in rated(traffic.cells)]
        return self._run(RateScorer(self.goal, rates, self.current), "Searching for more capacity")

    def search_capacity(self, rates: Rates, requests: int, *, brief: bool) -> Search:
        """As `search_rate`. If `brief`, it tries only the changes that pay most often."""
        self.space = replace(self.space, brief=brief)
        scorer = RateScorer(self.goal, [rates], self.current, _SAMPLE_ROOM_GAIN if brief else 0.0)
        return self._run(scorer, "Searching", requests)

    def _run(self, scorer: Scorer, topic: str, requests: int = 0) -> Search:
        self.begin(topic, requests)
        self._search = search = Search(self.space, self.current, scorer)
        search.run(stock_first=self.is_stock(self.current))
        return search

    @property
    def budget(self) -> int:
        """The token budget that the current vLLM starts with."""
        return self.engine.ceilings.max_chunk if self.engine.status else self.engine.found.chunk

    def is_stock(self, policy: Policy) -> bool:
        """Whether the target is vLLM, and its own flags give this policy."""
        return self.engine.target == "vllm" and not plug_in_keys(policy)

    def launch(
        self, policy: Policy, options: EngineOptions, *, exact_chunk: bool = False
    ) -> Launch:
        """What starts a server with these options under this policy."""
        if self.engine.target == "stepdeck":
            return stepdeck_launch(options, policy)
        setup: list[str] = []
        if estimate := self.cost.estimate:
            setup += estimate.vllm_flags
            # vLLM sizes its CUDA graphs by the batch slots, and the step costs depend on them.
            graph = graph_tokens(estimate.gpu, self.engine.found)
            if graph != graph_tokens(estimate.gpu, policy):
                setup += ["--max-cudagraph-capture-size", str(graph)]
            if options.quantize == "int4":
                self.notes.append(
                    "vLLM cannot make 4-bit weights: serve a checkpoint that has them"
                )
        return vllm_launch(options, policy, self.budget, setup, exact_chunk=exact_chunk)

    def searchable(self, traffic: Traffic, *, of_rates: bool) -> Traffic:
        """The traffic, cut down if it is long, since every policy is simulated on it."""

        def measure(part: Traffic) -> tuple[list[Prediction], float]:
            if of_rates and rated(part.cells) == part.cells:
                found = [self.rates(cell).at_once(self.current) for cell in part.cells]
            else:
                [found] = self.predictor.on_cells(part.cells, [self.current])
            effort = sum(weight * total(found, metric) for metric, weight in _EFFORT.items())
            return found, effort / (_RATE_EFFORT if of_rates else _LOAD_EFFORT)

        self.begin("Simulating the current policy")
        return self.cut(traffic, measure, "the search")

    def cut(self, traffic: Traffic, measure: Measure, purpose: str) -> Traffic:
        """The workload with fewer requests, until `measure` finds it small enough."""
        part = traffic
        for _ in range(_SHRINKS):
            found, excess = measure(part)
            counts = [_count(*each) for each in zip(part.cells, found, strict=True)]
            fewer = [
                min(n, max(_FEWEST_REQUESTS, int(0.95 * n / max(excess, 0.95)))) for n in counts
            ]
            if excess <= 1 or fewer == counts:
                break
            part = part.limited(fewer)
        if part is not traffic:
            which = "first" if traffic.trace is None else "heaviest"
            sizes = ", ".join(f"{cell.count} requests of {cell.name}" for cell in part.cells)
            self.notes.append(f"to save time, {purpose} took the {which} {sizes}")
        return part

    def command(self, policy: Policy) -> str | None:
        """The line that gives the engine this policy, unless it has it."""
        if not (change := change_between(self.engine.found, policy)):
            return None
        url = ["--url", without_secrets(self.engine.url)] if self.engine.url else []
        return shlex.join(["stepdeck", "policy", "set", *spell_assignments(change).split(), *url])


def rated(cells: Sequence[Cell]) -> list[Cell]:
    """The cells whose requests can arrive at any rate."""
    return [cell for cell in cells if not isinstance(cell, InjectCell)]


def total(predictions: Sequence[Prediction], metric: str) -> float:
    return sum(each.metrics[metric] or 0 for each in predictions)


def _count(cell: Cell, found: Prediction) -> int:
    """The cell's number of conversations. A trace may hold fewer than its cell asks for."""
    sent = max(1, int(found.metrics["requests"] or 1) // cell.turns)
    return min(cell.count or sent, sent) if isinstance(cell, TraceCell) else cell.count or sent
