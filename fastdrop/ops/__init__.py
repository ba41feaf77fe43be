"""Each op: its plan, its forward and its backward."""
