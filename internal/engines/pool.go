package engines

import (
	"database/sql"
	"time"
)

// PoolSize is the most connections that a process has to the control store.
const PoolSize = 16

// boundPool keeps what a burst has opened, since each new connection costs PostgreSQL a process and a password check.
func boundPool(db *sql.DB) {
	db.SetMaxOpenConns(PoolSize)
	db.SetMaxIdleConns(PoolSize)
	db.SetConnMaxIdleTime(time.Minute)
	db.SetConnMaxLifetime(time.Hour)
}
