module github.com/tollbook/tollbook/internal/bench

go 1.26.0

require (
	github.com/tollbook/tollbook v0.0.0
	golang.org/x/time v0.16.0
)

require (
	github.com/segmentio/asm v1.2.1 // indirect
	github.com/segmentio/encoding v0.5.4 // indirect
	github.com/zeebo/xxh3 v1.2.1 // indirect
	golang.org/x/sys v0.51.0 // indirect
)

replace github.com/tollbook/tollbook => ../..
