"""Model libraries behind small interfaces. Only the engine process loads one."""
