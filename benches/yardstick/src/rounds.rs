//! Interleaved rounds, so that a noisy machine disturbs all contenders alike.

/// Measures each contender in turn, `rounds` times after a round of warming up. Returns the figures of each.
pub fn interleave<C, T>(contenders: &[C], rounds: usize, mut measure: impl FnMut(&C) -> T) -> Vec<Vec<T>> {
    let mut figures: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 0..=rounds {
        // Each round starts one further on, so that nobody always goes first.
        for index in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
            let figure = measure(&contenders[index]);
            figures[index].extend((round > 0).then_some(figure));
        }
    }
    figures
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[((values.len() as f64 * share) as usize).min(values.len() - 1)]
}

/// The median, over the rounds, of one contender's figure divided by another's in the same round.
///
/// The speed of a shared machine shifts between rounds, which a ratio of two medians would take for a difference.
pub fn ratio(above: &[f64], below: &[f64]) -> f64 {
    median(above.iter().zip(below).map(|(above, below)| above / below))
}
