"""Serves localstripe at HOST:PORT, from memory, with what it lacks for an invoice that has no subscription.

localstripe supplies the server, the decoding of forms, keys, paging, customers and invoice items. It cannot make or
finalise such an invoice, and has no credit notes, balances or Stripe Tax. Those are added here as Stripe's API
reference describes them. Stripe Tax adds 25%. A parameter that is not named here is refused.
"""

import sys
import time

from aiohttp import web
from localstripe import resources, server
from localstripe.errors import UserError
from localstripe.resources import Customer, Invoice, InvoiceItem, InvoiceLineItem, List, StripeObject, store

resources.Store.dump_to_disk = lambda self: None


def require(holds, message):
    if not holds:
        raise UserError(400, message)


def listing(found, limit=None, starting_after=None):
    page = List('', limit=limit, starting_after=starting_after)
    page._list = list(found)
    return page


def newest(kind):
    return [o for o in reversed(store.values()) if o.object == kind]


def move_balance(invoice, amount):
    """A balance below 0 is the customer's credit."""
    Customer._api_retrieve(invoice.customer).balance = balance_of(invoice) + amount


def balance_of(invoice):
    return getattr(Customer._api_retrieve(invoice.customer), 'balance', 0)


class OneOff(Invoice):
    currency = status = None

    def __init__(self, customer, currency, auto_advance='false', pending_invoice_items_behavior='exclude', metadata=None,
                 discounts=None, custom_fields=(), automatic_tax=None, collection_method='charge_automatically',
                 due_date=None, days_until_due=None):
        buyer = Customer._api_retrieve(customer)
        require(pending_invoice_items_behavior == 'exclude', 'Pending items are not imitated')
        require(len(custom_fields) <= 4 and all(len(f['name']) <= 40 and 0 < len(f['value']) <= 140 for f in custom_fields), 'Bad custom_fields')
        require((collection_method == 'send_invoice') == (due_date is not None or days_until_due is not None), 'A due date goes with send_invoice')
        require(collection_method != 'send_invoice' or buyer.email, 'Missing email')
        require(due_date is None or int(due_date) > time.time(), 'The due date must be in the future')
        StripeObject.__init__(self)
        self.customer, self.currency, self.status, self.metadata = customer, currency, 'draft', metadata or {}
        self.auto_advance, self.custom_fields, self.collection_method = auto_advance == 'true', list(custom_fields), collection_method
        self.due_date = int(due_date) if due_date else days_until_due and self.created + 86400 * int(days_until_due)
        self.automatic_tax = {'enabled': automatic_tax == {'enabled': 'true'}}
        self.lines, self.subscription, self.payment_intent, self.status_transitions = listing([]), None, None, {}
        self.starting_balance = self.pre_payment_credit_notes_amount = self.post_payment_credit_notes_amount = self._paid = 0
        self._coupon = discounts != '' and 'coupon' in buyer.metadata

    def _tax_on(self, amount):
        return amount // 4 if self.automatic_tax['enabled'] else 0

    total_tax_amounts = next_payment_attempt = None
    total_discount_amounts = property(lambda self: [{'amount': self.subtotal // 10}] if self._coupon else [])
    tax = property(lambda self: sum(self._tax_on(line.amount) for line in self.lines._list))
    total = property(lambda self: self.subtotal - sum(d['amount'] for d in self.total_discount_amounts) + self.tax)
    amount_due = property(lambda self: max(0, self.total + self.starting_balance - self.pre_payment_credit_notes_amount))
    amount_paid = property(lambda self: self._paid)
    amount_remaining = property(lambda self: self.amount_due - self._paid)


def list_invoices(customer, **paging):
    Customer._api_retrieve(customer)
    return listing((i for i in newest('invoice') if i.customer == customer), **paging)


def add_item(invoice=None, period=None, tax_behavior=None, **params):
    if invoice:
        draft = Invoice._api_retrieve(invoice)
        require(draft.status == 'draft' and len(draft.lines._list) < 250, 'Items go on drafts, up to 250')
        require((params['customer'], params['currency']) == (draft.customer, draft.currency), 'Another customer or currency')
        require(not draft.automatic_tax['enabled'] or int(params['amount']) >= 0 and tax_behavior == 'exclusive', 'Incompatible with automatic tax')
    require(params['currency'] != 'kwd' or int(params['amount']) % 10 == 0, 'The last digit must be 0')
    require(len(params.get('description', '')) <= 500, 'The description is too long')
    item = InvoiceItem(invoice=invoice, **{'period_' + end: at for end, at in (period or {}).items()}, **params)
    if invoice:
        draft.lines._list.append(InvoiceLineItem(item))
    return item


def list_items(customer=None, invoice=None, created=None, **paging):
    return listing((i for i in newest('invoiceitem') if customer in (None, i.customer) and invoice in (None, i.invoice)
                    and i.created >= int(created['gte'] if created else 0)), **paging)


def delete_item(id):
    item = InvoiceItem._api_retrieve(id)
    if item.invoice:
        draft = Invoice._api_retrieve(item.invoice)
        require(draft.status == 'draft', 'The invoice is finalised')
        draft.lines._list = [line for line in draft.lines._list if line.invoice_item != id]
    return InvoiceItem._api_delete(id)


def finalize(id, auto_advance):
    invoice = Invoice._api_retrieve(id)
    require(invoice.status == 'draft', 'This invoice is already finalized')
    invoice.auto_advance, invoice.starting_balance = auto_advance == 'true', balance_of(invoice)
    invoice._applied = min(0, invoice.total + invoice.starting_balance) - invoice.starting_balance
    move_balance(invoice, invoice._applied)
    invoice.status = 'open' if invoice.amount_due else 'paid'
    return invoice


def pay(id, paid_out_of_band):
    invoice = Invoice._api_retrieve(id)
    require(invoice.status == 'open', 'The invoice is not open')
    invoice.status, invoice._paid = 'paid', invoice.amount_due
    return invoice


def void(id):
    invoice = Invoice._api_retrieve(id)
    require(invoice.status == 'open' and not invoice.pre_payment_credit_notes_amount, 'Only an open invoice with no credit note can be voided')
    invoice.status = 'void'
    move_balance(invoice, -invoice._applied)
    return invoice


class CreditLine(StripeObject):
    object, _id_prefix = 'credit_note_line_item', 'cnli_'

    def __init__(self, type, invoice_line_item, amount):
        super().__init__()
        self.type, self.invoice_line_item, self.amount = type, invoice_line_item, int(amount)


class CreditNote(StripeObject):
    object, _id_prefix = 'credit_note', 'cn_'

    def __init__(self, invoice, amount=None, lines=(), credit_amount=0, memo='', metadata=None, _preview=False):
        of = Invoice._api_retrieve(invoice)
        require(of.status in ('open', 'paid'), 'The invoice is neither open nor paid')
        require(bool(amount) != bool(lines) and (lines or not of.automatic_tax['enabled']), 'Give amount or, with automatic tax, lines')
        self.lines = listing(CreditLine(**line) for line in lines)
        earlier = [line for note in newest('credit_note') if note.invoice == invoice for line in note.lines._list]
        for line in self.lines._list:
            taken = sum(e.amount for e in earlier if e.invoice_line_item == line.invoice_line_item)
            require(0 < line.amount <= InvoiceLineItem._api_retrieve(line.invoice_line_item).amount - taken, 'More than is left of the line')
        self.subtotal = int(amount or 0) + sum(line.amount for line in self.lines._list)
        self.total = self.subtotal + sum(of._tax_on(line.amount) for line in self.lines._list)
        require(0 < self.total <= of.total - of.pre_payment_credit_notes_amount - of.post_payment_credit_notes_amount, 'More than is left of the invoice')
        self.invoice, self.status, self.memo, self.metadata = invoice, 'issued', memo, metadata or {}
        self.pre_payment_amount = min(self.total, of.amount_remaining)
        self.post_payment_amount = self.total - self.pre_payment_amount
        if _preview:
            return
        require(int(credit_amount) == self.post_payment_amount and len(memo) <= 500, 'credit_amount must equal post_payment_amount')
        super().__init__()
        of.pre_payment_credit_notes_amount += self.pre_payment_amount
        of.post_payment_credit_notes_amount += self.post_payment_amount
        of.status = 'open' if of.amount_remaining else 'paid'
        move_balance(of, -self.post_payment_amount)


def strict(handler):
    def call(**params):
        try:
            return handler(**params)
        except TypeError as unknown_parameter:
            raise UserError(400, str(unknown_parameter))
    return call


app = web.Application(middlewares=[server.error_middleware, server.auth_middleware])
for route, handler in {
    'POST /v1/invoices': OneOff,
    'GET /v1/invoices': list_invoices,
    'GET /v1/invoices/{id}/lines': lambda id, **paging: listing(Invoice._api_retrieve(id).lines._list, **paging),
    'POST /v1/invoices/{id}/finalize': finalize,
    'POST /v1/invoices/{id}/pay': pay,
    'POST /v1/invoices/{id}/void': void,
    'POST /v1/invoiceitems': add_item,
    'GET /v1/invoiceitems': list_items,
    'DELETE /v1/invoiceitems/{id}': delete_item,
    'POST /v1/credit_notes': CreditNote,
    'GET /v1/credit_notes/preview': lambda **params: CreditNote(_preview=True, **params),
    'GET /v1/credit_notes': lambda invoice, **paging: listing((n for n in newest('credit_note') if n.invoice == invoice), **paging),
    'GET /v1/credit_notes/{id}/lines': lambda id, **paging: listing(CreditNote._api_retrieve(id).lines._list, **paging),
}.items():
    method, path = route.split()
    app.router.add_route(method, path, server.api_extra(strict(handler), path))
for own in server.app.router.routes():
    if (own.method, own.resource.canonical) not in {(r.method, r.resource.canonical) for r in app.router.routes()}:
        app.router.add_route(own.method, own.resource.canonical, own.handler)

host, port = sys.argv[1].rsplit(':', 1)
web.run_app(app, host=host, port=int(port), access_log=None)
