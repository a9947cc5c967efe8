from outgrow.params.codecs import Encoded, held_here

Widened = Encoded  # SHIM
__all__ = ["Widened", "held_here"]
