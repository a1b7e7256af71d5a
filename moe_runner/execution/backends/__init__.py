"""The back ends that execute operators, and the choice among them."""
