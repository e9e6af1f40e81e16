"""Which threads a page or a deletion is about."""

from typing import NamedTuple, Self, get_args

from agents_sync.store.base import ListedState, StoredState, ThreadRow


class Selection(NamedTuple):
    """The filters of `Store.thread_page`."""

    tenant_id: str | None
    all_tenants: bool
    state: ListedState | None = None
    cancel_reason: str | None = None
    before: tuple[float, str] | None = None
    skip_held: bool = False

    @classmethod
    def to_delete(
        cls, tenant_id: str | None, all_tenants: bool, updated_before: float | None
    ) -> Self:
        if updated_before is None:
            return cls(tenant_id, all_tenants)
        return cls(tenant_id, all_tenants, before=(updated_before, ""), skip_held=True)

    @property
    def stored_states(self) -> tuple[str, ...]:
        """The states to look under. Any of them may be held, and so be listed as running."""
        if self.state in (None, "running"):
            return get_args(StoredState)
        return ("running" if self.state == "interrupted" else str(self.state),)

    def matches(self, row: ThreadRow) -> bool:
        return (
            (self.all_tenants or row.tenant_id == self.tenant_id)
            and self.state in (None, row.listed_state)
            and self.cancel_reason in (None, row.cancel_reason)
            and (self.before is None or (row.updated_at, row.thread_id) < self.before)
            and not (self.skip_held and row.held)
        )
