//! What has been read of a file. Its pieces come in any order, while the server may extend or truncate it.

use pgreel_repo::backup::{PAGE_SIZE, Page};

#[derive(Default)]
pub(super) struct PartlyRead {
    pages: Vec<Page>,
    /// Known once a reader has come to the end.
    size: Option<u64>,
    /// Stays false if a reader fails. Another may have met the end by then.
    is_closed: bool,
}

impl PartlyRead {
    pub(super) fn put(&mut self, first_page: usize, pages: &[Page]) {
        let end = first_page + pages.len();
        self.pages.resize(end.max(self.pages.len()), Page::default());
        self.pages[first_page..end].copy_from_slice(pages);
    }

    /// The earliest end counts, since only up to there has all been read. Replay makes up for the rest.
    pub(super) fn ends_at(&mut self, size: u64) {
        self.size = Some(self.size.map_or(size, |other| other.min(size)));
    }

    pub(super) fn has_ended(&self) -> bool {
        self.size.is_some()
    }

    /// Every piece up to the end has been read.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    /// The size and the pages, if it was closed.
    pub(super) fn finish(mut self) -> Option<(u64, Vec<Page>)> {
        let size = self.size.filter(|_| self.is_closed)?;
        self.pages.truncate(size.div_ceil(PAGE_SIZE as u64) as usize);
        Some((size, self.pages))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_changes_its_length_between_two_readers_has_no_gap() {
        let pages = [1, 2, 3, 4, 5].map(|byte| Page { hash: [byte; 16], ..Page::default() });
        // Pieces of two pages. The second met the end after one, and the third found the file longer.
        let pieces = [(0, &pages[..2]), (2, &pages[2..3]), (4, &pages[4..])];
        for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
            let mut file = PartlyRead::default();
            for (first, piece) in order.map(|index| pieces[index]) {
                file.put(first, piece);
                if piece.len() < 2 {
                    file.ends_at(((first + piece.len()) * PAGE_SIZE) as u64);
                }
            }
            file.close();
            assert_eq!(file.finish(), Some((3 * PAGE_SIZE as u64, pages[..3].to_vec())));
        }
    }

    #[test]
    fn meeting_the_end_does_not_make_a_file_whole() {
        let mut file = PartlyRead::default();
        file.put(2, &[Page::default()]);
        file.ends_at(3 * PAGE_SIZE as u64);
        assert_eq!(file.finish(), None);
    }
}
