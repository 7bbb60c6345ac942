// A job's metric points, downsampled so that the count stays bounded.

const MAX_POINTS = 1600;
const BUCKET_COUNT = 400;

/** Matches the rule by which the coordinator sums a point's `loss`. */
export const isLoss = (name) => name.endsWith("loss") && !name.startsWith("held_out");

export const listMetricNames = (points) => [
  ...new Set(points.flatMap((point) => Object.keys(point.metrics))),
];

/** Builds a chart line from the points that have a finite value. */
export function buildLine(label, points, getValue, getX = (point) => point.step) {
  const finitePoints = points.filter((point) => Number.isFinite(getValue(point)));
  return { label, x: finitePoints.map(getX), y: finitePoints.map(getValue) };
}

export class Curve {
  #points = new Map();

  /** A step may arrive again with its evaluation, and older points may arrive after newer ones. */
  add(point) {
    const metrics = { ...this.#points.get(point.step)?.metrics, ...point.metrics };
    this.#points.set(point.step, { ...point, metrics });
    if (this.#points.size > MAX_POINTS) this.#downsample();
  }

  get points() {
    return [...this.#points.values()].sort((a, b) => a.step - b.step);
  }

  /** Each bucket keeps its first point and the one with the most metrics, which preserves evaluations. */
  #downsample() {
    const points = this.points;
    const width = 2 ** Math.ceil(Math.log2(points.at(-1).step / BUCKET_COUNT));
    const countMetrics = (point) => Object.keys(point.metrics).length;
    const buckets = new Map();
    for (const point of points) {
      const bucket = Math.floor(point.step / width);
      const [first, mostComplete] = buckets.get(bucket) ?? [point, point];
      buckets.set(bucket, [first, countMetrics(point) > countMetrics(mostComplete) ? point : mostComplete]);
    }
    const kept = [...buckets.values(), points.slice(-20)].flat();
    this.#points = new Map(kept.map((point) => [point.step, point]));
  }
}
