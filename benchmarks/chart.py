"""Renders step latencies as an SVG bar chart."""

from html import escape

from benchmarks.latency import DIRECT, RUBRICD, Comparison

WIDTH, LEFT_MARGIN, MAX_BAR_WIDTH, BAR_HEIGHT = 640, 130, 430, 20
COLOURS = {"rubricd": "#1f6fb2", "script": "#d08a2e", "direct calls": "#9aa0a6"}


def render_chart(comparisons: dict[str, Comparison], is_simulated: bool) -> str:
    """Return the SVG. Comparisons of the same workload share a scale."""
    title = f"Wait per training step, in seconds{' (simulated H100s)' if is_simulated else ''}"
    elements, y = [_format_text(16, 26, title, 'font-size="15" font-weight="bold"')], 34
    for name, comparison in comparisons.items():
        same_workload = [
            other for other in comparisons.values() if other.workload == comparison.workload
        ]
        max_latency = max(
            latency for other in same_workload for latency in _get_bar_values(other).values()
        )
        y += 22
        elements.append(_format_text(16, y, name, 'font-weight="bold"'))
        y += 8
        for label, latency in _get_bar_values(comparison).items():
            width = MAX_BAR_WIDTH * latency / max_latency
            elements += [
                _format_text(LEFT_MARGIN - 8, y + 13, label, 'text-anchor="end"'),
                f'<rect x="{LEFT_MARGIN}" y="{y}" width="{width:.0f}" height="{BAR_HEIGHT - 3}" '
                f'fill="{COLOURS[label]}"/>',
                _format_text(LEFT_MARGIN + width + 6, y + 13, f"{latency:.1f}"),
            ]
            y += BAR_HEIGHT
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 12}" '
        f'viewBox="0 0 {WIDTH} {y + 12}" font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join(
        [opening_tag, '<rect width="100%" height="100%" fill="#fff"/>', *elements, "</svg>\n"]
    )


def _get_bar_values(comparison: Comparison) -> dict[str, float]:
    bars = {"rubricd": comparison.runs[RUBRICD].latency, "script": comparison.baseline.latency}
    return bars | (
        {"direct calls": comparison.runs[DIRECT].latency} if DIRECT in comparison.runs else {}
    )


def _format_text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
