"""Scripts that time fastdrop and read its machine code."""
