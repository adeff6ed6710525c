"""The GPU code generator. It writes Triton source; only `worker` imports Triton."""
