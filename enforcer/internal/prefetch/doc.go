// Package prefetch starts bringing memory into the processor's cache, without
// waiting for it. It is a hint: any address is safe, and nothing is read.
package prefetch
