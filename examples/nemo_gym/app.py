"""The entry point of a NeMo Gym resources server. Copy it to resources_servers/rubricd/."""

from rubricd.client.nemo_gym import RubricResourcesServer

app = RubricResourcesServer.run_webserver()
