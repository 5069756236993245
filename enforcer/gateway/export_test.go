package gateway

var CallerOf = callerOf
