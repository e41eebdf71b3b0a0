def check_task_key(head, task):
    if head.task.key != task.key:
        raise ValueError(f"{head.task.key} does not match dispatched task {task.key}")
