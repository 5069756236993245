package portal

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"encoding/csv"
	"fmt"
	"html/template"
	"io"
	"io/fs"
	"mime"
	"net/http"
	"path"
	"regexp"
	"slices"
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
	//go:embed portal.js
	script []byte
	//go:embed icon.svg
	icon []byte
)

// templates has each file of templates/ by name, inside layout.html. They are parsed
// at first use, since most commands show no page.
var templates = sync.OnceValue(func() map[string]*template.Template {
	assetVersion := fmt.Sprintf("%.6x", sha256.Sum256(slices.Concat(styleSheet, script)))
	layout := template.New("layout.html").Funcs(templateFuncs).Funcs(template.FuncMap{"assetVersion": func() string { return assetVersion }})
	template.Must(layout.ParseFS(templateFiles, "templates/layout.html", "templates/parts.html", "templates/forms.html", "templates/lists.html"))
	files, _ := fs.Glob(templateFiles, "templates/*.html") // the pattern is well formed
	pages := map[string]*template.Template{}
	for _, file := range files {
		pages[strings.TrimSuffix(path.Base(file), ".html")] = template.Must(template.Must(layout.Clone()).ParseFS(templateFiles, file))
	}
	return pages
})

// ownAssets allows the portal's style sheet and script, and none inside a page.
const ownAssets = "style-src 'self'; script-src 'self'"

// setSecurityHeaders forbids frames, caching and whatever allowed does not name.
func setSecurityHeaders(h http.Header, allowed string) {
	h.Set("Content-Security-Policy", "default-src 'none'; "+allowed+"; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'")
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "same-origin")
	h.Set("Cache-Control", "no-store")
}

func serveAsset(mediaType string, content []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		setSecurityHeaders(w.Header(), "style-src 'none'")
		w.Header().Set("Content-Type", mediaType)
		w.Header().Set("Cache-Control", "max-age=86400")
		_, _ = w.Write(content) // this fails only if the client has gone
	}
}

func render[T any](p *page, name, title string, data T) error {
	p.Title = title
	return renderStatus(p, http.StatusOK, name, data)
}

// renderStatus makes the whole page before it answers, so that a failure is never half a page.
func renderStatus[T any](p *page, status int, name string, data T) error {
	var html bytes.Buffer
	if err := templates()[name].Execute(&html, data); err != nil {
		return err
	}
	return p.send(status, htmlType, html.Bytes())
}

const htmlType = "text/html; charset=utf-8"

// response sends a whole answer: a page, a document or a download.
type response struct {
	w http.ResponseWriter
	// whose is the tenant whose figures a download has, if it has only one's.
	whose string
}

func (r response) send(status int, mediaType string, body []byte) error {
	r.w.Header().Set("Content-Type", mediaType)
	r.w.WriteHeader(status)
	_, _ = r.w.Write(body) // this fails only if the client has gone
	return nil
}

var styleElement = regexp.MustCompile(`(?s)<style>(.*?)</style>`)

// allowOwnStyle is for a self-contained page, such as an invoice. It allows no style sheet but the one inside it.
func (r response) allowOwnStyle(html []byte) {
	if style := styleElement.FindSubmatch(html); style != nil {
		sum := sha256.Sum256(style[1])
		setSecurityHeaders(r.w.Header(), "style-src 'sha256-"+base64.StdEncoding.EncodeToString(sum[:])+"'")
	}
}

var unsafeInFileName = regexp.MustCompile(`[^\pL\pN_.-]+`)

// offerAs makes the answer a download, whose name says which tenant it is about.
func (r response) offerAs(name string) {
	name = strings.TrimLeft(unsafeInFileName.ReplaceAllString(fmt.Sprintf("%.60s-%s", r.whose, name), "-"), "-.")
	r.w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": name}))
}

func (r response) sendFile(name, mediaType string, body []byte) error {
	r.offerAs(name)
	return r.send(http.StatusOK, mediaType, body)
}

func (r response) sendCSV(name string, rows [][]string) error {
	for _, row := range rows {
		for i := range row {
			row[i] = spreadsheet.Text(row[i])
		}
	}
	return r.sendFigures(name, rows)
}

// sendFigures is sendCSV for rows that hold no text of a user's, so that a negative amount stays a number.
func (r response) sendFigures(name string, rows [][]string) error {
	var body bytes.Buffer
	if err := csv.NewWriter(&body).WriteAll(rows); err != nil {
		return err
	}
	return r.sendFile(name+".csv", "text/csv; charset=utf-8", body.Bytes())
}

// relayExport passes on one of the API's exports.
func relayExport(p *page, route string, query params) error {
	response, err := p.site.client.Do(p.ctx, client.Request{Method: http.MethodGet, Path: route, Query: query})
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	const headBytes = 64 << 10 // more than a document has up to the end of its style sheet
	body := bufio.NewReaderSize(response.Body, headBytes)
	if query["format"] == "html" {
		head, _ := body.Peek(headBytes) // a shorter document is returned whole
		p.allowOwnStyle(head)
	} else {
		_, file, _ := mime.ParseMediaType(response.Header.Get("Content-Disposition")) // the API wrote it
		p.offerAs(file["filename"])
	}
	for _, name := range []string{"Content-Type", "Content-Length"} {
		p.w.Header().Set(name, response.Header.Get(name))
	}
	if _, err := io.Copy(p.w, body); err != nil {
		panic(http.ErrAbortHandler) // a short file must not look whole
	}
	return nil
}
