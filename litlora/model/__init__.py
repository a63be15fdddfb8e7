"""The one decoder, in plain torch. It knows nothing of sharding or file formats."""
