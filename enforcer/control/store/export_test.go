package store

var ChangesSince = changesSince
