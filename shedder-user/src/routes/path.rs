//! The ways in which backends read a path.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// The bytes of all readings together that one request may cost.
const BUDGET: usize = 32 << 10;

/// Each bit is one habit that some backends have, beside what RFC 3986 prescribes.
#[derive(Clone, Copy)]
struct Habits(u8);

impl Habits {
    /// Takes `%2F` for a slash, as nginx does.
    const DECODES_FIRST: u8 = 1;
    const DECODES_TWICE: u8 = 1 << 1;
    /// As on Windows, and in WHATWG's URLs.
    const SPLITS_AT_BACKSLASH: u8 = 1 << 2;
    /// Drops `;x` from each segment, as Tomcat does.
    const DROPS_PARAMETERS: u8 = 1 << 3;
    /// Routes the path as it came, as Express does.
    const KEEPS_DOTS: u8 = 1 << 4;
    const KEEPS_ENCODED_DOTS: u8 = 1 << 5;
    /// So that the `..` of `//..` takes nothing away.
    const MERGES_SLASHES_LAST: u8 = 1 << 6;
    /// Reads on past `#` and a zero byte, as Go does.
    const READS_ON: u8 = 1 << 7;

    fn has(self, habit: u8) -> bool {
        self.0 & habit != 0
    }

    /// Those that could make a difference to this path.
    fn relevant_to(path: &[u8]) -> Self {
        let once: Cow<[u8]> = percent_decode(path).into();
        let twice: Cow<[u8]> = percent_decode(&once).into();
        let has = |pair: &[u8; 2]| twice.array_windows().any(|it| it == pair);
        let is_encoded = once.len() < path.len();
        let habits = [
            (Self::DECODES_FIRST, is_encoded),
            (Self::DECODES_TWICE, twice.len() < once.len()),
            (Self::SPLITS_AT_BACKSLASH, twice.contains(&b'\\')),
            (Self::DROPS_PARAMETERS, twice.contains(&b';')),
            (Self::KEEPS_DOTS, has(b"..")),
            (Self::KEEPS_ENCODED_DOTS, has(b"..") && is_encoded),
            (Self::MERGES_SLASHES_LAST, has(b"..")),
            (Self::READS_ON, twice.contains(&b'#') || twice.contains(&0)),
        ];
        Self(habits.iter().map(|(habit, is_relevant)| habit * u8::from(*is_relevant)).sum())
    }

    fn read(self, path: &[u8], hear: &mut impl FnMut(&[Cow<[u8]>])) {
        let path = if self.has(Self::READS_ON) { path } else { before(path, b'#') };
        let mut path = Cow::from(path);
        for habit in [Self::DECODES_FIRST, Self::DECODES_TWICE] {
            if self.has(habit) {
                path = percent_decode(&path).collect::<Vec<_>>().into();
            }
        }
        let path = if self.has(Self::READS_ON) { &path } else { before(&path, 0) };
        let is_separator =
            |byte: &u8| *byte == b'/' || *byte == b'\\' && self.has(Self::SPLITS_AT_BACKSLASH);
        let mut segments: Vec<Cow<[u8]>> = Vec::new();
        for raw in path.split(is_separator).skip(1) {
            let raw = if self.has(Self::DROPS_PARAMETERS) { before(raw, b';') } else { raw };
            let segment: Cow<[u8]> =
                if self.has(Self::DECODES_FIRST) { raw.into() } else { percent_decode(raw).into() };
            match if self.has(Self::KEEPS_ENCODED_DOTS) { raw } else { &segment } {
                b".." if !self.has(Self::KEEPS_DOTS) => _ = segments.pop(),
                b"" if !self.has(Self::MERGES_SLASHES_LAST) => {}
                b"." => {}
                _ => segments.push(segment),
            }
        }
        segments.retain(|segment| !segment.is_empty());
        hear(&segments);
    }
}

fn before(bytes: &[u8], end: u8) -> &[u8] {
    bytes.split(|byte| *byte == end).next().unwrap_or(bytes)
}

/// Gives the segments of each reading of a path that may have a query. `None` if it could mean too much to list.
pub fn for_each_reading(target: &[u8], mut hear: impl FnMut(&[Cow<[u8]>])) -> Option<()> {
    let path = before(target, b'?');
    let Habits(relevant) = (path.len() <= BUDGET).then(|| Habits::relevant_to(path))?;
    if path.len() << relevant.count_ones() > BUDGET {
        return None;
    }
    let subsets = (0..=relevant).filter(|habits| habits & !relevant == 0);
    subsets.for_each(|habits| Habits(habits).read(path, &mut hear));
    Some(())
}

/// What is left of `//a/b` for a backend that takes the path for a URL, and so `a` for its host.
pub fn after_host(target: &[u8]) -> Option<&[u8]> {
    let is_slash = |byte: &u8| b"/\\".contains(byte);
    let slashes = target.iter().position(|byte| !is_slash(byte)).filter(|count| *count > 1)?;
    let rest = before(&target[slashes..], b'?');
    Some(&rest[rest.iter().position(is_slash)?..])
}
