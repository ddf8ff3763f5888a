//! PageRank by power iteration, in time linear in the edges.

const DAMPING: f64 = 0.85;

/// The mean change of a rank at which the iteration stops.
const TOLERANCE: f64 = 1e-9;
const MAX_ROUNDS: usize = 200;

/// The ranks of vertices `0..count`, which sum to `count`. An edge that stands twice counts twice.
pub fn pagerank(count: usize, sources: &[u32], targets: &[u32]) -> Vec<f64> {
    // The edges, by target, so that each round writes in order.
    let mut out_degrees = vec![0_u32; count];
    let mut starts = vec![0_usize; count + 1];
    for (&source, &target) in sources.iter().zip(targets) {
        out_degrees[source as usize] += 1;
        starts[target as usize + 1] += 1;
    }
    for vertex in 0..count {
        starts[vertex + 1] += starts[vertex];
    }
    let mut incoming = vec![0; sources.len()];
    let mut next = starts.clone();
    for (&source, &target) in sources.iter().zip(targets) {
        incoming[next[target as usize]] = source;
        next[target as usize] += 1;
    }

    let mut ranks = vec![1.0; count];
    let mut shares = vec![0.0; count];
    for _ in 0..MAX_ROUNDS {
        // A vertex with no way out gives its rank to all.
        let mut stranded = 0.0;
        for ((share, &rank), &degree) in shares.iter_mut().zip(&ranks).zip(&out_degrees) {
            if degree == 0 { stranded += rank } else { *share = rank / f64::from(degree) }
        }
        let base = 1.0 - DAMPING + DAMPING * stranded / count as f64;
        let mut change = 0.0;
        for (rank, edges) in ranks.iter_mut().zip(starts.windows(2)) {
            let received: f64 = incoming[edges[0]..edges[1]].iter().map(|&source| shares[source as usize]).sum();
            let new = base + DAMPING * received;
            change += (new - *rank).abs();
            *rank = new;
        }
        if change <= TOLERANCE * count as f64 {
            break;
        }
    }
    ranks
}
