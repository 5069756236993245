package portal_test

// excludeAndWithdraw takes out the one call of [runAPrepaidBalance].
func excludeAndWithdraw(s *site, b tab) {
	b.signIn(s.Address.Admin, s.token(b.T, `{"role":"finance"}`))
	b.press("Exclusions")
	b.fill("Show what it is worth", "of", "tailspin")
	b.press("Show what it is worth")
	b.want("needs a from and a later to")
	b.fill("Show what it is worth", "from", "2020-01-01")
	b.fill("Show what it is worth", "to", "2099-01-01T00:00:01Z")
	b.fill("Show what it is worth", "credential", "web-1")
	b.press("Show what it is worth")
	b.check("exclusion-worth", "It takes 1 of the billable records of tailspin", "0.40 USD", "No usage has been excluded")
	b.fill("Exclude it", "id", hostile)
	b.fill("Exclude it", "reason", "A leak")
	b.press("Exclude it")
	b.check("exclusions", "The usage has been excluded.", hostile, "credential web-1")
	b.press("Balances")
	b.want("1,250.00 USD")

	b.press("Exclusions")
	b.fill("Withdraw it", "sure", "on", "id", hostile)
	b.fill("Withdraw it", "reason", "No leak")
	b.press("Withdraw it")
	b.want("Withdrawn: No leak")
	b.press("Balances")
	b.want("1,249.60 USD")
}
