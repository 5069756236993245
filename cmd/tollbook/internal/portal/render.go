package portal

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/csv"
	"fmt"
	"html/template"
	"io"
	"io/fs"
	"net/http"
	"path"
	"regexp"
	"strings"
	"sync"

	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/spreadsheet"
)

var (
	//go:embed templates
	templateFiles embed.FS
	//go:embed style.css
	styleSheet []byte
	//go:embed icon.svg
	icon []byte
)

// templates has each file of templates/ by name, set in layout.html. Most commands never need them.
var templates = sync.OnceValue(func() map[string]*template.Template {
	styleVersion := fmt.Sprintf("%.6x", sha256.Sum256(styleSheet))
	layout := template.New("layout.html").Funcs(words).Funcs(template.FuncMap{"styleVersion": func() string { return styleVersion }})
	template.Must(layout.ParseFS(templateFiles, "templates/layout.html", "templates/parts.html"))
	files, _ := fs.Glob(templateFiles, "templates/*.html") // the pattern is well formed
	pages := map[string]*template.Template{}
	for _, file := range files {
		pages[strings.TrimSuffix(path.Base(file), ".html")] = template.Must(template.Must(layout.Clone()).ParseFS(templateFiles, file))
	}
	return pages
})

const ownStyle = "'self'"

// protect sets the headers of every answer. Only styles may be loaded, and only from styles.
func protect(h http.Header, styles string) {
	h.Set("Content-Security-Policy", "default-src 'none'; style-src "+styles+"; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "same-origin")
	h.Set("Cache-Control", "no-store")
}

func serveAsset(mediaType string, content []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		protect(w.Header(), "'none'")
		w.Header().Set("Content-Type", mediaType)
		w.Header().Set("Cache-Control", "max-age=86400")
		_, _ = w.Write(content) // a client that has left is past helping
	}
}

func render[T any](v *visit, name, title string, data T) error {
	v.Title = title
	return renderStatus(v, http.StatusOK, name, data)
}

// renderStatus makes the whole page before it answers, so that a failure is never half a page.
func renderStatus[T any](v *visit, status int, name string, data T) error {
	var html bytes.Buffer
	if err := templates()[name].Execute(&html, data); err != nil {
		return err
	}
	return v.send(status, htmlType, html.Bytes())
}

const htmlType = "text/html; charset=utf-8"

func (v *visit) send(status int, mediaType string, body []byte) error {
	v.w.Header().Set("Content-Type", mediaType)
	v.w.WriteHeader(status)
	_, _ = v.w.Write(body) // a client that has left is past helping
	return nil
}

var styleElement = regexp.MustCompile(`(?s)<style>(.*?)</style>`)

// sendDocument shows a self-contained page, such as an invoice, and allows its own style sheet alone.
func (v *visit) sendDocument(html []byte) error {
	if style := styleElement.FindSubmatch(html); style != nil {
		sum := sha256.Sum256(style[1])
		protect(v.w.Header(), "'sha256-"+base64.StdEncoding.EncodeToString(sum[:])+"'")
	}
	return v.send(http.StatusOK, htmlType, html)
}

// sendFile offers a download. Its name must hold none of a user's text.
func (v *visit) sendFile(name, mediaType string, body []byte) error {
	v.w.Header().Set("Content-Disposition", `attachment; filename="`+name+`"`)
	return v.send(http.StatusOK, mediaType, body)
}

func (v *visit) wantsCSV() bool { return v.Param("format") == "csv" }

func (v *visit) sendCSV(name string, rows [][]string) error {
	for _, row := range rows {
		for i := range row {
			row[i] = spreadsheet.Text(row[i])
		}
	}
	var body bytes.Buffer
	if err := csv.NewWriter(&body).WriteAll(rows); err != nil {
		return err
	}
	return v.sendFile(name+".csv", "text/csv; charset=utf-8", body.Bytes())
}

// relay passes on one of the API's exports.
func (v *visit) relay(route string, query params) error {
	response, err := v.site.calls.Do(v.ctx, client.Request{Method: http.MethodGet, Path: route, Query: query})
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	if query["format"] == "html" {
		return v.sendDocument(body)
	}
	v.w.Header().Set("Content-Disposition", response.Header.Get("Content-Disposition"))
	return v.send(http.StatusOK, response.Header.Get("Content-Type"), body)
}
