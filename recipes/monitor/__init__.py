"""The reducer that turns events into live figures, and the findings drawn from them."""
