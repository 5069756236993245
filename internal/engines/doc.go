// Package engines connects to the broker, the warehouse and the control store,
// with the settings that exact books depend on. Embedded and external engines go
// through the same code.
//
// No error from this package holds a password. The package starts no engine and
// creates no table.
package engines
