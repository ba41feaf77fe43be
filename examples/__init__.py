"""Programs that train with fastdrop."""
