"""A user's reward functions, for the rows that rubricd does not score."""


def compute_verl_score(data_source, solution_str, ground_truth, extra_info=None):
    is_correct = f"<answer>{ground_truth['answer_idx']}</answer>" in solution_str
    return {"score": float(is_correct), "acc": float(is_correct), "predicted_answer": "dropped"}


def compute_gym_reward(body):
    return float(body.response.output_text == body.expected_answer)
