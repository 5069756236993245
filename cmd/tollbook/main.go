// Command tollbook enforces API quotas, and keeps books of every decision that can be proven complete.
package main

import "github.com/tollbook/tollbook/cmd/tollbook/internal/cli"

func main() { cli.Main() }
