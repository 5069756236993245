package portal

import (
	"net/http"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/client"
)

func numberingPage(v *visit) error {
	numbering, err := get[billing.Numbering](v, "/numbering", nil)
	if err != nil {
		return err
	}
	return render(v, "numbering", "Invoice numbers", struct {
		*visit
		billing.Numbering
	}{v, numbering})
}

func confirmNumbers(v *visit) error {
	if v.r.PostFormValue("sure") == "" {
		return trouble{http.StatusBadRequest, "Tick the box to confirm that these are the last numbers."}
	}
	last := billing.LastNumbers{Invoice: strings.TrimSpace(v.r.PostFormValue("invoice")), CreditNote: strings.TrimSpace(v.r.PostFormValue("credit_note"))}
	_, err := client.Call[billing.Numbering](v.ctx, v.site.calls, client.Request{Method: http.MethodPost, Path: "/numbering/confirm", Body: client.JSON(last)})
	if err != nil {
		return err
	}
	return v.redirect(v.To("numbering", "done", "confirm"))
}
