//! Numbers as they are pasted from GDB, QEMU and source code.

use std::num::IntErrorKind;

use virtq::DeviceAddress;

/// Parses `0x8000_1000`, `0000000080001000:`, `$1 = (void *) 0x80001000 <ring>` and the like. Digits
/// alone are decimal, unless they start with a 0 or include a letter.
pub fn parse_number(text: &str) -> Result<u64, String> {
    parse_with_radix(text).map(|(number, _)| number)
}

pub fn parse_address(text: &str) -> Result<DeviceAddress, String> {
    parse_number(text).map(DeviceAddress::new)
}

/// As [`parse_address`], for an address that is usually page-aligned. Decimal digits that are aligned only as
/// hexadecimal have probably lost their `0x`, and would silently name other bytes.
pub fn parse_page_address(text: &str) -> Result<DeviceAddress, String> {
    match parse_with_radix(text)? {
        (number, 10) if number % 1000 == 0 && number % 4096 != 0 => {
            Err(format!("write 0x{number} if it is hexadecimal, or {number:#x} if it is decimal"))
        }
        (number, _) => Ok(DeviceAddress::new(number)),
    }
}

/// Returns the number, and the radix that it was written in.
fn parse_with_radix(text: &str) -> Result<(u64, u32), String> {
    let text = text.to_lowercase().replace(['_', '\'', '`'], "");
    let value =
        text.split('<').next().and_then(|prefix| prefix.rsplit(['=', ')']).next()).unwrap_or("");
    let value = value.trim().trim_end_matches([':', ',', ';']).trim_end_matches(['u', 'l']);
    let (digits, radix) = match value.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None if value.starts_with('0') || value.contains(char::is_alphabetic) => (value, 16),
        None => (value, 10),
    };
    u64::from_str_radix(digits, radix).map(|number| (number, radix)).map_err(|error| {
        match error.kind() {
            IntErrorKind::PosOverflow => "it does not fit in 64 bits".into(),
            _ => "expected a number such as 0x80001000".into(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_parses_to_the_same_address() {
        for text in [
            "0x8000a000",
            "0X8000A000",
            " 0x8000_a000\r\n",
            "8000a000",
            "000000008000a000:",
            "00000000`8000a000",
            "2147524608",
            "2_147_524_608,",
            "0x8000a000ULL",
            "0x8000a000 <ring+64>",
            "$3 = (struct virtq_desc *) 0x8000a000 <ring>",
        ] {
            assert_eq!(parse_page_address(text), Ok(DeviceAddress::new(0x8000_a000)), "{text}");
        }
        assert_eq!(parse_page_address("0000000080001000"), Ok(DeviceAddress::new(0x8000_1000)));
        assert_eq!(parse_page_address("0"), Ok(DeviceAddress::new(0)));
    }

    #[test]
    fn invalid_and_ambiguous_addresses_are_rejected() {
        for text in ["", "0x", "-16", "ring", "0x1g", "1.5", "0x10 0x20", "0x1_0000_0000_0000_0000"]
        {
            assert!(parse_address(text).is_err(), "{text}");
        }
        assert!(
            parse_page_address("80000000").unwrap_err().contains("0x80000000 if it is hexadecimal")
        );
    }
}
