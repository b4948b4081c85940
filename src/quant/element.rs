//! The narrow floats that values are stored as.

use float8::F8E4M3;

use crate::common::words::word_enum;

word_enum! {
    /// The type of a format's values, by its bits of exponent and mantissa. Neither has an infinity.
    pub(crate) enum Element ("element type") {
        E4m3 = "e4m3",
        E2m1 = "e2m1",
    }
}

/// What each e2m1 code without the sign bit stands for.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const E2M1_SIGN: u8 = 0x8;
const E4M3_NAN: u8 = 0x7f;

impl Element {
    pub const fn bits(self) -> usize {
        match self {
            Self::E4m3 => 8,
            Self::E2m1 => 4,
        }
    }

    pub const fn per_byte(self) -> usize {
        8 / self.bits()
    }

    /// The byte that holds the element at `index`, and the bit that it starts at.
    pub const fn place(self, index: usize) -> (usize, usize) {
        (index * self.bits() / 8, index * self.bits() % 8)
    }

    pub const fn largest(self) -> f32 {
        match self {
            Self::E4m3 => 448.0,
            Self::E2m1 => 6.0,
        }
    }

    /// The nearest code, ties to even, saturating. e2m1 has no NaN and gives 0: the block's scale must carry it.
    pub fn encode(self, value: f32) -> u8 {
        match self {
            Self::E4m3 if value.is_nan() => E4M3_NAN,
            Self::E4m3 => F8E4M3::from_f32(value).to_bits(),
            Self::E2m1 if value.is_nan() => 0,
            Self::E2m1 => {
                let reaches = |&code: &usize| {
                    let midpoint = E2M1[code - 1].midpoint(E2M1[code]);
                    value.abs() > midpoint || value.abs() == midpoint && code % 2 == 0
                };
                let sign = if value.is_sign_negative() { E2M1_SIGN } else { 0 };
                sign | (1..E2M1.len()).filter(reaches).count() as u8
            }
        }
    }

    /// One of the two numbers of this type round `value`, chosen by a `uniform` number so that the mean is `value`. It
    /// saturates.
    pub fn round_stochastically(self, value: f32, uniform: f32) -> f32 {
        let magnitude = value.abs().clamp(0.0, self.largest());
        let step = self.step_at(magnitude);
        let steps = magnitude / step;
        ((steps.floor() + f32::from(uniform < steps.fract())) * step).copysign(value)
    }

    /// What the code in the low bits of `code` stands for.
    pub fn decode(self, code: u8) -> f32 {
        match self {
            Self::E4m3 => F8E4M3::from_bits(code).to_f32(),
            Self::E2m1 => {
                let magnitude = E2M1[usize::from(code % E2M1_SIGN)];
                if code & E2M1_SIGN == 0 { magnitude } else { -magnitude }
            }
        }
    }

    /// The gap between the values with the exponent of this code.
    pub fn step(self, code: u8) -> f32 {
        self.step_at(self.decode(code))
    }

    fn step_at(self, value: f32) -> f32 {
        let (least_exponent, mantissa_bits) = match self {
            Self::E4m3 => (-6, 3),
            Self::E2m1 => (0, 1),
        };
        libm::ldexpf(1.0, libm::ilogbf(value).max(least_exponent) - mantissa_bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_is_its_own_nearest() {
        for &element in Element::ALL {
            for code in (0..1u16 << element.bits()).map(|code| code as u8) {
                let value = element.decode(code);
                assert_eq!(element.encode(value), if value.is_nan() { E4M3_NAN } else { code }, "{element}");
            }
        }
    }

    #[test]
    fn a_step_leads_to_the_next_code() {
        for &element in Element::ALL {
            for code in 0..element.encode(element.largest()) {
                assert_eq!(element.decode(code) + element.step(code), element.decode(code + 1), "{element}");
            }
        }
    }

    #[test]
    fn ties_go_to_the_even_code() {
        let ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];
        assert_eq!(ties.map(|tie| Element::E2m1.encode(tie)), [0, 2, 2, 4, 4, 6, 6]);
    }

    #[test]
    fn stochastic_rounding_has_no_bias() {
        for (value, neighbours) in [(0.125, [0.0, 0.5]), (-1.875, [-1.5, -2.0]), (2.75, [2.0, 3.0]), (5.5, [4.0, 6.0])]
        {
            let rounded = (0..64).map(|draw| Element::E2m1.round_stochastically(value, draw as f32 / 64.0));
            assert!(rounded.clone().all(|each| neighbours.contains(&each)), "{value}");
            assert_eq!(rounded.sum::<f32>() / 64.0, value);
        }
        assert_eq!([3.0, 7.0].map(|value| Element::E2m1.round_stochastically(value, 0.0)), [3.0, 6.0]);
    }

    #[test]
    fn large_values_saturate() {
        for &element in Element::ALL {
            assert_eq!(element.decode(element.encode(f32::MIN)), -element.largest(), "{element}");
        }
    }
}
