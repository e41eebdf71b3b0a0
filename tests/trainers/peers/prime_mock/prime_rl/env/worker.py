from types import SimpleNamespace


def episode_head(episode):
    return SimpleNamespace(task=SimpleNamespace(key=episode.task.key), traces=episode.traces)


async def run_task(env, task, context):
    [slot] = env.slots(task)
    episode = await env.run_slot(slot, context)
    return episode_head(episode)
