#![no_main]

use larch_fuzz::LOG_FILES as TARGET;

libfuzzer_sys::fuzz_target!(init: TARGET.sow(), |input: &[u8]| {
    (TARGET.run)(input);
});
