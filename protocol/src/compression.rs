//! Kafka's four codecs, in the framings that its clients use. Every output has a cap.
//!
//! Invariant: decompressing allocates no more than that cap, and 16 MiB for the decoder itself.

use std::fmt;
use std::io::{self, Read, Write};
use std::str::FromStr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use zstd::zstd_safe::{self, zstd_sys::ZSTD_ErrorCode};

/// Java frames Snappy in blocks behind this magic and two version numbers; librdkafka does not.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_VERSIONS: &[u8] = &[0, 0, 0, 1, 0, 0, 0, 1];
const XERIAL_BLOCK_BYTES: usize = 32 << 10;

/// The most that one byte can stand for.
const SNAPPY_RATIO_MAX: usize = 22;
const ZSTD_RATIO_MAX: usize = 1 << 15;
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// Consumers' decoders refuse a larger window.
const ZSTD_WINDOW_LOG_MAX: u8 = 27;

/// In a broker, records that decompress to more than this wait for [`large_turn`].
pub const SMALL_BYTES_MAX: usize = 4 << 20;

/// Large records get this much room at once. The allocator maps such a block and gives it back,
/// where it would keep each smaller step on the way, for each thread.
const LARGE_ROOM_BYTES: usize = 64 << 20;

/// Blocks until no other thread holds large decompressed records. Hold the turn as long as them.
pub fn large_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Codec {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

/// Why compressed records cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum DecompressError {
    #[error("the records decompress to more than {limit_bytes} bytes")]
    TooLarge { limit_bytes: usize },
    #[error("the records are not valid {codec}: {cause}")]
    Corrupt { codec: Codec, cause: String },
}

impl Codec {
    /// Every codec, in the order of its id.
    pub const ALL: [Codec; 5] = [Codec::None, Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

    /// The codec with this id in a batch's attributes.
    pub fn from_id(id: u8) -> Option<Codec> {
        Self::ALL.get(usize::from(id)).copied()
    }

    /// Kafka's name for the codec.
    pub fn name(self) -> &'static str {
        ["none", "gzip", "snappy", "lz4", "zstd"][self as usize]
    }

    /// Appends `plain`, compressed, to `out`. Without a `level` the codec's default applies;
    /// Snappy and LZ4 have only one.
    pub fn compress(self, plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) {
        self.try_compress(plain, level, out).expect("compressing into memory cannot fail");
    }

    fn try_compress(self, plain: &[u8], level: Option<i32>, out: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Codec::None => out.extend_from_slice(plain),
            Codec::Gzip => {
                let level = level.and_then(|level| u32::try_from(level).ok()).unwrap_or(6).min(9);
                let mut gzip = flate2::write::GzEncoder::new(out, flate2::Compression::new(level));
                gzip.write_all(plain)?;
                gzip.finish()?;
            }
            Codec::Snappy => {
                out.extend_from_slice(XERIAL_MAGIC);
                out.extend_from_slice(XERIAL_VERSIONS);
                let mut snappy = snap::raw::Encoder::new();
                for block in plain.chunks(XERIAL_BLOCK_BYTES) {
                    let packed = snappy.compress_vec(block)?;
                    out.extend_from_slice(&(packed.len() as u32).to_be_bytes());
                    out.extend_from_slice(&packed);
                }
            }
            Codec::Lz4 => {
                // Java's reader takes independent blocks only.
                let info = FrameInfo::new()
                    .block_size(BlockSize::Max64KB)
                    .block_mode(BlockMode::Independent);
                let mut lz4 = FrameEncoder::with_frame_info(info, out);
                lz4.write_all(plain)?;
                lz4.finish()?;
            }
            Codec::Zstd => out.extend(zstd::bulk::compress(plain, level.unwrap_or(3))?),
        }
        Ok(())
    }

    /// Decompresses `packed`, giving up as soon as the output would pass `limit_bytes`.
    pub fn decompress(self, packed: &[u8], limit_bytes: usize) -> Result<Vec<u8>, DecompressError> {
        let mut out = Vec::with_capacity(room(packed.len().saturating_mul(4), limit_bytes));
        match self.decompress_into(packed, limit_bytes, &mut out) {
            Ok(true) => {
                out.shrink_to_fit();
                Ok(out)
            }
            Ok(false) => Err(DecompressError::TooLarge { limit_bytes }),
            Err(cause) => Err(DecompressError::Corrupt { codec: self, cause: cause.to_string() }),
        }
    }

    /// Returns whether the whole input fitted.
    fn decompress_into(self, packed: &[u8], limit: usize, out: &mut Vec<u8>) -> io::Result<bool> {
        match self {
            Codec::None => read_capped(packed, limit, out),
            Codec::Gzip => read_capped(flate2::bufread::MultiGzDecoder::new(packed), limit, out),
            Codec::Snappy => unsnap(packed, limit, out),
            Codec::Lz4 => read_capped(FrameDecoder::new(packed), limit, out),
            Codec::Zstd => unzstd(packed, limit, out),
        }
    }
}

fn read_capped(mut from: impl Read, limit_bytes: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    while out.len() < limit_bytes {
        grow(out, 1, limit_bytes);
        let room = out.capacity().min(limit_bytes) - out.len();
        if from.by_ref().take(room as u64).read_to_end(out)? < room {
            return Ok(true);
        }
    }
    Ok(from.read(&mut [0])? == 0)
}

/// Makes room for `more` bytes. Left to itself, a vector would double past the limit.
fn grow(out: &mut Vec<u8>, more: usize, limit_bytes: usize) {
    if out.capacity() - out.len() < more {
        out.reserve_exact(room(out.len() + out.len().max(more), limit_bytes) - out.len());
    }
}

/// How much to allocate for `bytes`.
fn room(bytes: usize, limit_bytes: usize) -> usize {
    if bytes > SMALL_BYTES_MAX { bytes.max(LARGE_ROOM_BYTES) } else { bytes }.min(limit_bytes)
}

/// A streaming decoder would allocate whatever window the frame asks for. In one pass the output is
/// the window, at the price of guessing its size.
fn unzstd(packed: &[u8], limit_bytes: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    const NO_ROOM: usize = (ZSTD_ErrorCode::ZSTD_error_dstSize_tooSmall as usize).wrapping_neg();
    const SINGLE_SEGMENT: u8 = 1 << 5;
    if let Some([flags, window, ..]) = packed.strip_prefix(&ZSTD_MAGIC)
        && flags & SINGLE_SEGMENT == 0
        && 10 + (window >> 3) > ZSTD_WINDOW_LOG_MAX
    {
        return Err(io::Error::other("its window is over 128 MiB"));
    }
    let possible = packed.len().saturating_mul(ZSTD_RATIO_MAX);
    let stated = zstd_safe::get_frame_content_size(packed).ok().flatten();
    let mut guess = stated.map_or(packed.len().saturating_mul(16), |bytes| bytes as usize);
    loop {
        let room = room(guess.max(64 << 10).min(possible), limit_bytes);
        *out = Vec::new();
        out.reserve_exact(room);
        match zstd_safe::decompress(out, packed) {
            Ok(length) => return Ok(length <= limit_bytes),
            Err(NO_ROOM) if room == limit_bytes => return Ok(false),
            Err(NO_ROOM) if room < possible => guess = room.saturating_mul(8),
            Err(code) => return Err(io::Error::other(zstd_safe::get_error_name(code))),
        }
    }
}

fn unsnap(packed: &[u8], limit_bytes: usize, out: &mut Vec<u8>) -> io::Result<bool> {
    let mut block = |block: &[u8]| -> io::Result<bool> {
        let (start, length) = (out.len(), snap::raw::decompress_len(block)?);
        if length > limit_bytes - start {
            return Ok(false);
        }
        if length > block.len().saturating_mul(SNAPPY_RATIO_MAX) {
            return Err(io::Error::other("a block claims more than it can hold"));
        }
        grow(out, length, limit_bytes);
        out.resize(start + length, 0);
        snap::raw::Decoder::new().decompress(block, &mut out[start..])?;
        Ok(true)
    };
    let Some(framed) = packed.strip_prefix(XERIAL_MAGIC) else { return block(packed) };
    let cut_short = || io::Error::other("a block is cut short");
    let mut rest = framed.get(XERIAL_VERSIONS.len()..).ok_or_else(cut_short)?;
    while !rest.is_empty() {
        let (length, tail) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let length = u32::from_be_bytes(*length) as usize;
        let (this, tail) = tail.split_at_checked(length).ok_or_else(cut_short)?;
        if !block(this)? {
            return Ok(false);
        }
        rest = tail;
    }
    Ok(true)
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Codec {
    type Err = String;

    fn from_str(name: &str) -> Result<Codec, String> {
        Self::ALL
            .into_iter()
            .find(|codec| codec.name() == name)
            .ok_or_else(|| format!("{name:?} is not a codec; use none, gzip, snappy, lz4 or zstd"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_codec_stops_one_byte_past_the_limit() {
        let plain: Vec<u8> = (0..200_000u32).map(|n| (n % 251) as u8).collect();
        for codec in Codec::ALL {
            let mut packed = Vec::new();
            codec.compress(&plain, None, &mut packed);
            assert_eq!(codec.decompress(&packed, plain.len()).unwrap(), plain, "{codec}");
            let limit_bytes = plain.len() - 1;
            let refused = codec.decompress(&packed, limit_bytes);
            assert_eq!(refused, Err(DecompressError::TooLarge { limit_bytes }), "{codec}");
        }
    }

    #[test]
    fn no_codec_allocates_past_the_limit() {
        let plain = vec![7; 300_001];
        for codec in Codec::ALL {
            let mut packed = Vec::new();
            codec.compress(&plain, None, &mut packed);
            let mut out = Vec::new();
            assert!(codec.decompress_into(&packed, plain.len(), &mut out).unwrap(), "{codec}");
            assert_eq!(out.capacity(), plain.len(), "{codec}");
        }
    }

    #[test]
    fn zstd_of_unstated_size_is_read_in_any_window_that_consumers_take() {
        let plain = vec![7; 3 << 20];
        let streamed = |window_log| {
            let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
            zstd.window_log(window_log).unwrap();
            zstd.write_all(&plain).unwrap();
            zstd.finish().unwrap()
        };
        let twice = streamed(27).repeat(2);
        assert!(Codec::Zstd.decompress(&twice, usize::MAX).unwrap() == plain.repeat(2));
        let limit_bytes = 2 * plain.len() - 1;
        let refused = Codec::Zstd.decompress(&twice, limit_bytes).err();
        assert_eq!(refused, Some(DecompressError::TooLarge { limit_bytes }));
        let refused = Codec::Zstd.decompress(&streamed(28), usize::MAX).err().unwrap();
        assert!(refused.to_string().contains("window"), "{refused}");
    }

    #[test]
    fn snappy_is_read_without_its_framing_too() {
        let packed = snap::raw::Encoder::new().compress_vec(b"larch larch larch").unwrap();
        assert_eq!(Codec::Snappy.decompress(&packed, 100).unwrap(), b"larch larch larch");
    }
}
