package api

import (
	"context"
	"io"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/reconcile"
	"github.com/tollbook/tollbook/reconcile/report"
)

type reportFileRequest struct {
	ProofRequest
	Tenant string `query:"tenant" maxLength:"1024"`
	Format string `query:"format" enum:"html,xlsx" default:"html"`
}

var reportFormats = map[string]struct {
	mediaType string
	write     func(*report.Document, io.Writer) error
}{
	"html": {"text/html; charset=utf-8", (*report.Document).WriteHTML},
	"xlsx": {"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", (*report.Document).WriteXLSX},
}

func mountReportFiles(r *router, h proofHandlers) {
	op := operation("GET /reconcile/file", "Get the reconciliation as a page or a workbook, with every row", tokens.RoleFinance)
	content := map[string]*huma.MediaType{}
	for _, f := range reportFormats {
		content[f.mediaType] = &huma.MediaType{Schema: &huma.Schema{Description: "As the format says."}}
	}
	op.Responses = map[string]*huma.Response{"200": {Description: "The file.", Content: content}}
	register(r, op, h.reportFile)
}

func (h proofHandlers) reportFile(ctx context.Context, in *reportFileRequest) (*huma.StreamResponse, error) {
	found, err := h.reconcile(ctx, &reconcileRequest{in.ProofRequest, in.Tenant, reconcile.MaxRows})
	if err != nil {
		return nil, err
	}
	name, format := "reconciliation", reportFormats[in.Format]
	if in.Period != "" {
		name += "-" + in.Period // it has been checked, and needs no escaping
	}
	headers := map[string]string{
		"Content-Type": format.mediaType, "Content-Disposition": `attachment; filename="` + name + "." + in.Format + `"`, "X-Content-Type-Options": "nosniff",
	}
	return spilledResponse(headers, func(w io.Writer) error { return format.write(report.New(&found), w) })
}
