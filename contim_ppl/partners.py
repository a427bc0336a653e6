"""Partner rules: how a triggered node picks the other end of its event."""

from contim_ppl.building.partners import Partners, active, anyone, recent, shared, usual

__all__ = ["Partners", "active", "anyone", "recent", "shared", "usual"]
