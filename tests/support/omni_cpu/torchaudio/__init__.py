"""The server imports torchaudio for its speech routes, which these tests never call. No build of it fits this torch."""
