//! Tells from its first bytes whether input can be read as lines.

pub const UTF8_BOM: &[u8] = b"\xEF\xBB\xBF";
/// How much of the input's start is looked at.
pub const SAMPLE_BYTES: usize = 128;

/// Why splitting input that starts with `start` at LF would give garbage.
pub fn check(start: &[u8]) -> Result<(), String> {
    let name = match start {
        [0xFF, 0xFE, 0, 0, ..] | [0, 0, 0xFE, 0xFF, ..] => "UTF-32",
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => "UTF-16",
        [0x1F, 0x8B, 0x08, ..] => {
            return Err("this is gzip data; unpack it (zcat), or keep its bytes with -D".into());
        }
        _ if is_bare_utf16(&start[..start.len().min(SAMPLE_BYTES)]) => "UTF-16",
        _ => return Ok(()),
    };
    Err(format!(
        "this is {name} text; save it as UTF-8 (iconv -t UTF-8), or keep its bytes with -D"
    ))
}

/// Without a BOM, Latin text in UTF-16 shows as a zero in every other byte.
fn is_bare_utf16(sample: &[u8]) -> bool {
    let (units, _) = sample.as_chunks::<2>();
    let is_text = |byte: u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    let latin = |high: usize| {
        units.iter().filter(|unit| unit[high] == 0 && is_text(unit[1 - high])).count()
    };
    units.len() >= 2 && latin(0).max(latin(1)) * 4 > units.len() * 3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf16_is_named_in_both_byte_orders_with_or_without_a_bom() {
        for text in ["\u{feff}日本\n", "one\r\ntwo é\r\n"] {
            for order in [u16::to_le_bytes, u16::to_be_bytes] {
                let bytes: Vec<_> = text.encode_utf16().flat_map(order).collect();
                assert!(check(&bytes).unwrap_err().contains("UTF-16"), "{bytes:?}");
            }
        }
    }

    #[test]
    fn other_bytes_pass_even_with_zeros_among_them() {
        for bytes in [&b""[..], b"a\0", b"a\0b\n", b"caf\xe9\n", b"\0\0\0\0\0\0", b"\x01\0\x02\0"] {
            assert_eq!(check(bytes), Ok(()), "{bytes:?}");
        }
    }
}
