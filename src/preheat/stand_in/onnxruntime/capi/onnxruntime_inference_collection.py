from preheat import InferenceSession, IOBinding, OrtDevice, OrtValue  # noqa: F401
from preheat.api.opened import Session  # noqa: F401
