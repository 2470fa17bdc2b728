//! How close a result has to be to the reference.

use approx::abs_diff_eq;
use tilefold::{DType, Role};

use crate::Failure;

/// The largest ‖got − want‖ / ‖want‖ of a result, for inputs of `dtype`.
pub fn tolerance(role: Role, dtype: DType) -> f64 {
    let [output, gradient] = match dtype {
        DType::F16 => [1e-3, 3e-3],
        DType::Bf16 => [6e-3, 1.5e-2],
        _ => [2e-5, 1e-4],
    };
    if role.is_gradient() { gradient } else { output }
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// Holds a result to the reference, and returns its relative error. `noise` is the f32 rounding of terms that cancel
/// in each element. NaN on either side fails.
pub fn compare(role: Role, dtype: DType, got: &[f64], want: &[f64], width: usize, noise: f64) -> Result<f64, Failure> {
    if got.len() != want.len() {
        return Err(format!("`{role}` has {} elements, not {}", got.len(), want.len()).into());
    }
    let close = |got: f64, want: f64| match role {
        Role::Lse => got == want || want.is_finite() && abs_diff_eq!(got, want, epsilon = 1e-3 + 1e-5 * want.abs()),
        _ => got.is_finite() && want.is_finite(),
    };
    if let Some(n) = (0..got.len()).find(|&n| !close(got[n], want[n])) {
        return Err(format!("element {n} of `{role}` is {}, and the reference has {}", got[n], want[n]).into());
    }
    if role == Role::Lse || got.is_empty() {
        return Ok(0.0);
    }
    let miss = |(got, want): (&[f64], &[f64])| norm(got.iter().zip(want).map(|(got, want)| got - want));
    let misses: Vec<f64> = got.chunks(width).zip(want.chunks(width)).map(miss).collect();
    let norms: Vec<f64> = want.chunks(width).map(|row| norm(row.iter().copied())).collect();
    let (tolerance, whole_miss, whole) =
        (tolerance(role, dtype), norm(misses.iter().copied()), norm(norms.iter().copied()));
    if whole_miss > tolerance * whole + noise * (got.len() as f64).sqrt() {
        return Err(
            format!("`{role}` is off by {:.2e}, past the tolerance of {tolerance:.1e}", whole_miss / whole).into()
        );
    }
    let mut sorted = norms.clone();
    sorted.sort_by(f64::total_cmp);
    let (median, slack) = (sorted[sorted.len() / 2], if role.is_gradient() { 15.0 } else { 5.0 });
    let scale = |row: usize| norms[row].max(median);
    match (0..norms.len()).find(|&row| misses[row] > slack * tolerance * scale(row) + noise * (width as f64).sqrt()) {
        Some(row) => Err(format!("row {row} of `{role}` is off by {:.2e}", misses[row] / scale(row)).into()),
        None => Ok(if whole > noise * (got.len() as f64).sqrt() / tolerance { whole_miss / whole } else { 0.0 }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(role: Role, got: &[f64], want: &[f64]) -> bool {
        compare(role, DType::F16, got, want, 1, 0.0).is_ok()
    }

    #[test]
    fn nan_on_either_side_fails() {
        for role in [Role::Out, Role::Lse] {
            assert!(accepts(role, &[1.0], &[1.0]));
            assert!(!accepts(role, &[f64::NAN], &[1.0]));
            assert!(!accepts(role, &[1.0], &[f64::NAN]));
            assert!(!accepts(role, &[f64::NAN], &[f64::NAN]));
        }
    }

    #[test]
    fn an_lse_of_minus_infinity_matches_only_itself() {
        assert!(accepts(Role::Lse, &[f64::NEG_INFINITY], &[f64::NEG_INFINITY]));
        assert!(!accepts(Role::Lse, &[-3e38], &[f64::NEG_INFINITY]));
    }

    #[test]
    fn one_wrong_row_fails_among_many_right_ones() {
        let mut got = vec![1.0; 10_000];
        got[7] = 1.01;
        assert!(!accepts(Role::Out, &got, &vec![1.0; 10_000]));
    }
}
