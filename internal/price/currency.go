package price

import "strings"

// currencies lists ISO 4217's codes by their number of decimals. Metals and
// other codes with no minor unit are left out. A withdrawn code stays, because
// stored prices and invoices name it. The tables of x/text follow CLDR, which
// differs from ISO 4217 for the Iraqi dinar and a dozen more.
var currencies = [...]string{
	0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX UYI VND VUV XAF XOF XPF",
	2: `AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BMD BND BOB BOV BRL BSD BTN BWP BYN BZD CAD CDF CHE CHF CHW CNY
		COP COU CRC CUC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ GYD HKD HNL HTG HUF IDR ILS INR
		IRR JMD KES KGS KHR KPW KYD KZT LAK LBP LKR LRD LSL MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MXV MYR MZN NAD NGN
		NIO NOK NPR NZD PAB PEN PGK PHP PKR PLN QAR RON RSD RUB SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP SZL THB
		TJS TMT TOP TRY TTD TWD TZS UAH USD USN UYU UZS VED VES WST XAD XCD XCG YER ZAR ZMW ZWG`,
	3: "BHD IQD JOD KWD LYD OMR TND",
	4: "CLF UYW",
}

var minorUnits = func() map[string]int {
	units := map[string]int{}
	for decimals, codes := range currencies {
		for code := range strings.FieldsSeq(codes) {
			units[code] = decimals
		}
	}
	return units
}()

// MinorUnits returns how many decimals an ISO 4217 currency has, and false for any other text.
func MinorUnits(currency string) (decimals int, ok bool) {
	decimals, ok = minorUnits[currency]
	return decimals, ok
}
