"""For ms-swift's `--external_plugins`. The import registers the reward function `rubricd`."""

import rubricd.client.ms_swift  # noqa: F401
