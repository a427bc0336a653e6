"""Relations say which earlier events can trigger an event from i to j."""

from contim_ppl.building.relations import (
    NETWORK,
    RECEIVER_RECEIVED,
    RECEIVER_SENT,
    REPEAT,
    REPLY,
    SENDER_RECEIVED,
    SENDER_SENT,
    Relation,
    possible_in,
)

__all__ = [
    "NETWORK",
    "RECEIVER_RECEIVED",
    "RECEIVER_SENT",
    "REPEAT",
    "REPLY",
    "SENDER_RECEIVED",
    "SENDER_SENT",
    "Relation",
    "possible_in",
]
