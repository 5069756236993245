package schemas

import (
	"embed"
	"fmt"
	"regexp"
	"strings"
	"text/template"
)

//go:embed ddl/*.sql
var ddlFiles embed.FS

// By default ClickHouse syncs neither inserted nor merged parts. It also keeps
// column statistics, which no query here needs, and merges about five parts at
// a time, which rewrites each record more often.
const tableSettings = `SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
	old_parts_lifetime = 480, auto_statistics_types = '', merge_selector_base = 12`

var clusterName = regexp.MustCompile(`^[\w.{}-]*$`)

// DDL returns the ClickHouse statements of each schema version, oldest first.
// Version 0 only creates the table that lists the versions applied. With a
// cluster name the tables are replicated across that cluster's one shard.
func DDL(cluster string) ([][]string, error) {
	if !clusterName.MatchString(cluster) {
		return nil, fmt.Errorf("cluster name %q may hold only letters, digits, dots, hyphens, underscores and a {macro}", cluster)
	}
	onCluster, replicated := "", ""
	if cluster != "" {
		onCluster, replicated = "ON CLUSTER '"+cluster+"'", "Replicated"
	}
	files, err := template.New("").Funcs(template.FuncMap{
		"onCluster": func() string { return onCluster },
		// A replicated engine without a path takes the server's default_replica_path.
		"engine": func(name string, args ...string) string {
			return replicated + name + "(" + strings.Join(args, ", ") + ")"
		},
		"settings": func() string { return tableSettings },
	}).ParseFS(ddlFiles, "ddl/*.sql")
	if err != nil {
		return nil, err
	}
	entries, err := ddlFiles.ReadDir("ddl")
	if err != nil {
		return nil, err
	}
	versions := make([][]string, len(entries))
	for i, entry := range entries {
		var text strings.Builder
		if err := files.ExecuteTemplate(&text, entry.Name(), nil); err != nil {
			return nil, err
		}
		versions[i] = strings.Split(strings.TrimSuffix(text.String(), ";\n"), ";\n")
	}
	return versions, nil
}
