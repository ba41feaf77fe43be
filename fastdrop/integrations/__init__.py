"""Callbacks for other libraries' trainers. Each module imports its library, so this package imports none of them."""
