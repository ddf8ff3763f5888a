//! Lloyd's k-means from k-means++ starts. The best of several starts on a sample is refined on all points.

use fastrand::Rng;

const STARTS: usize = 10;
const SAMPLE_POINTS: usize = 20_000;
const MAX_ROUNDS: usize = 100;

/// The share of the cost that a round must save for another to follow.
const TOLERANCE: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct Cluster {
    pub centre: Vec<f64>,
    pub size: usize,
    /// The sum of the squared distances from its points to its centre.
    pub cost: f64,
}

/// At most `count` clusters of the points whose coordinates are `columns`, ordered by centre.
pub fn kmeans(columns: &[&[f64]], count: usize) -> Vec<Cluster> {
    let flat: Vec<f64> = (0..columns[0].len()).flat_map(|row| columns.iter().map(move |column| column[row])).collect();
    // Sorted, so that the answer does not depend on the order in which threads read the rows.
    let mut sorted: Vec<&[f64]> = flat.chunks(columns.len()).collect();
    sorted.sort_unstable_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
    let points = sorted.concat();
    let width = columns.len();
    let mut rng = Rng::with_seed(1);
    let sample: Vec<f64> = match SAMPLE_POINTS.max(10 * count) {
        most if sorted.len() <= most => points.clone(),
        most => (0..most).flat_map(|_| sorted[rng.usize(..sorted.len())]).copied().collect(),
    };
    let tries = (0..STARTS).map(|_| refine(&sample, width, start(&sample, width, count, Vec::new(), &mut rng)));
    let best = tries.min_by(|a, b| total_cost(a).total_cmp(&total_cost(b))).unwrap_or_default();
    let mut centres: Vec<f64> = best.into_iter().flat_map(|cluster| cluster.centre).collect();
    if centres.len() < count * width {
        // The sample may have missed the few points that differ.
        centres = start(&points, width, count, centres, &mut rng);
    }
    let mut clusters = refine(&points, width, centres);
    clusters.sort_by(|a, b| a.centre.partial_cmp(&b.centre).unwrap_or(std::cmp::Ordering::Equal));
    clusters
}

fn total_cost(clusters: &[Cluster]) -> f64 {
    clusters.iter().map(|cluster| cluster.cost).sum()
}

#[inline]
fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum()
}

/// Adds to the `centres` one by one, each point with odds in step with its squared distance from the nearest so far.
fn start(points: &[f64], width: usize, count: usize, mut centres: Vec<f64>, rng: &mut Rng) -> Vec<f64> {
    let mut nearest = vec![f64::MAX / 2.0 / points.len() as f64; points.len() / width];
    for number in 0..count {
        if centres.len() == number * width {
            let mut left = rng.f64() * nearest.iter().sum::<f64>();
            let picked = nearest.iter().position(|&odds| {
                left -= odds;
                left < 0.0
            });
            let Some(row) = picked else { break };
            centres.extend_from_slice(&points[row * width..][..width]);
        }
        let centre = &centres[number * width..][..width];
        for (nearest, point) in nearest.iter_mut().zip(points.chunks(width)) {
            *nearest = nearest.min(distance(point, centre));
        }
    }
    centres
}

fn refine(points: &[f64], width: usize, mut centres: Vec<f64>) -> Vec<Cluster> {
    let mut clusters = Vec::new();
    let mut last_cost = f64::INFINITY;
    for _ in 0..MAX_ROUNDS {
        clusters = assign(points, width, &centres);
        centres = clusters.iter().flat_map(|cluster| cluster.centre.iter().copied()).collect();
        let cost = total_cost(&clusters);
        if last_cost - cost <= TOLERANCE * cost {
            break;
        }
        last_cost = cost;
    }
    clusters
}

/// Gives each point to its nearest centre, and moves each centre to the mean of its points.
fn assign(points: &[f64], width: usize, centres: &[f64]) -> Vec<Cluster> {
    let mut clusters = vec![Cluster { centre: vec![0.0; width], size: 0, cost: 0.0 }; centres.len() / width];
    for point in points.chunks_exact(width) {
        let distances = centres.chunks_exact(width).map(|centre| distance(point, centre)).enumerate();
        let (nearest, cost) =
            distances.fold((0, f64::INFINITY), |best, next| if next.1 < best.1 { next } else { best });
        let cluster = &mut clusters[nearest];
        cluster.centre.iter_mut().zip(point).for_each(|(sum, value)| *sum += value);
        cluster.size += 1;
        cluster.cost += cost;
    }
    for (cluster, old) in clusters.iter_mut().zip(centres.chunks(width)) {
        cluster.centre.iter_mut().for_each(|sum| *sum /= cluster.size as f64);
        cluster.cost = (cluster.cost - cluster.size as f64 * distance(&cluster.centre, old)).max(0.0);
    }
    clusters.retain(|cluster| cluster.size > 0);
    clusters
}
