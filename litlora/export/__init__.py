"""From an adapter to what other programs load: a merged model, a GGUF adapter, a repository on the hub."""
