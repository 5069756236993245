package prefetch

// Lines asks for n cache lines, the first at address and each stride bytes after the last. n is at least 1.
func Lines(address uintptr, n, stride int)
