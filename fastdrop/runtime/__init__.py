"""What every call needs from torch and from this process."""
