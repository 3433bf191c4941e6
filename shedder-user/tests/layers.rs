//! Imports run one way: between folders in a fixed order, and between files in no circle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use syn::visit::Visit;

/// A module may name only those in later layers.
const USER_LAYERS: &[&[&str]] = &[
    &["cli"],
    &["daemon"],
    &["datapath", "kubernetes", "observe", "serve"],
    &["discovery", "incidents"],
    &["capture", "explain", "procfs", "sockets", "status"],
    &["engine", "routes", "rules"],
    &["config"],
    &["logging", "privileges"],
    &["clock", "histogram", "text"],
];

const COMMON_LAYERS: &[&[&str]] = &[
    &["verdict"],
    &["fair", "watch"],
    &["maps"],
    &["connection"],
    &["classify", "mark", "mptcp", "settings"],
    &["flow", "gate", "protocol", "quic", "reply", "rules"],
    &["packet", "quota", "socket"],
    &["bucket", "counters"],
    &["tier", "word"],
];

type Name = Vec<String>;

/// What one file names, outside its tests.
#[derive(Default)]
struct Module {
    /// Each imported name and its path, as written.
    uses: BTreeMap<String, Name>,
    /// The paths in its code and its private imports. A re-export by itself depends on nothing.
    paths: Vec<Name>,
}

impl Module {
    fn add_use(&mut self, tree: &syn::UseTree, mut path: Name, is_export: bool) {
        let (ident, alias) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add_use(&step.tree, path, is_export);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|it| self.add_use(it, path.clone(), is_export));
            }
            syn::UseTree::Glob(_) => return self.paths.push(path),
            syn::UseTree::Name(name) => (&name.ident, None),
            syn::UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        path.extend((ident != "self").then(|| ident.to_string()));
        self.paths.extend((!is_export).then(|| path.clone()));
        self.uses.insert(alias.unwrap_or_else(|| path[path.len() - 1].clone()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(&item.tree, Vec::new(), !matches!(item.vis, syn::Visibility::Inherited));
    }

    fn visit_item_mod(&mut self, _tests: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn of(package: &str) -> Self {
        let mut all = Self::default();
        all.read(&Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(package).join("src"), &[]);
        all
    }

    fn read(&mut self, directory: &Path, parent: &[String]) {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let name = [parent, &[stem.to_owned()]].concat();
            match stem {
                _ if path.is_dir() => self.read(&path, &name),
                _ if path.extension() != Some("rs".as_ref()) => {}
                "main" | "tests" => {}
                "lib" | "mod" => self.add(parent.into(), &fs::read_to_string(&path).unwrap()),
                _ => self.add(name, &fs::read_to_string(&path).unwrap()),
            }
        }
    }

    fn add(&mut self, name: Name, code: &str) {
        self.0.entry(name).or_default().visit_file(&syn::parse_file(code).unwrap());
    }

    /// The file that defines what `path` names in the file `from`.
    fn resolve(&self, from: &Name, path: &[String]) -> Name {
        let Some((first, rest)) = path.split_first() else { return from.clone() };
        let child = [from, std::slice::from_ref(first)].concat();
        match (first.as_str(), self.0[from].uses.get(first)) {
            ("crate", _) => self.resolve(&Vec::new(), rest),
            ("super", _) => self.resolve(&from[..from.len() - 1].into(), rest),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest),
            (_, Some(target)) if target[0] != *first => {
                self.resolve(from, &[target, rest].concat())
            }
            _ => from.clone(),
        }
    }

    fn imports(&self, from: &Name) -> BTreeSet<Name> {
        // A lone word is a variable, or an import, and not the child module of that name.
        let module = &self.0[from];
        let paths =
            module.paths.iter().filter(|it| it.len() > 1 || module.uses.contains_key(&it[0]));
        paths.map(|path| self.resolve(from, path)).filter(|target| target != from).collect()
    }

    /// The files that lie on a circle, each with those of its imports that lead back to it.
    fn circles(&self) -> Vec<String> {
        let imports: BTreeMap<_, _> = self.0.keys().map(|it| (it, self.imports(it))).collect();
        let leads = |from: &Name, to: &Name| {
            let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
            while let Some(name) = pending.pop() {
                pending.extend(imports[name].iter().filter(|import| seen.insert(*import)));
            }
            seen.contains(to)
        };
        let describe = |name: &Name| {
            let back = imports[name].iter().filter(|import| leads(import, name));
            let back: Vec<_> = back.map(|import| import.join("::")).collect();
            (!back.is_empty()).then(|| format!("{} → {}", name.join("::"), back.join(", ")))
        };
        self.0.keys().filter_map(describe).collect()
    }

    /// The files that name a path with this segment.
    fn naming(&self, word: &str) -> impl Iterator<Item = &Name> {
        let names_it = move |module: &Module| module.paths.iter().flatten().any(|it| it == word);
        self.0.iter().filter(move |(_, module)| names_it(module)).map(|(name, _)| name)
    }
}

#[test]
fn a_circle_is_found_through_re_exports_and_parents() {
    let mut sample = Crate::default();
    let mut add =
        |name: &str, code| sample.add(name.split_terminator('/').map(Into::into).collect(), code);
    add("", "");
    add("a", "pub use b::B; pub use c::C; pub struct A(B);");
    add("a/b", "use crate::d::{self, D as E};");
    add("a/c", "use super::A;");
    add("d", "fn f(_: crate::between::B) -> crate::a::A {}");
    add("between", "use crate::x::X;");
    add("x", "use crate::y::Y;");
    add("y", "use crate::x::X;");
    assert_eq!(sample.circles(), ["a → a::b", "a::b → d", "d → a", "x → y", "y → x"]);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for package in ["shedder-common", "shedder-user"] {
        let circles = Crate::of(package).circles();
        assert!(circles.is_empty(), "in {package}:\n{}", circles.join("\n"));
    }
}

#[test]
fn folders_import_only_later_layers() {
    for (package, layers) in [("shedder-common", COMMON_LAYERS), ("shedder-user", USER_LAYERS)] {
        // The crate's root comes last.
        let layer = |name: &Name| {
            let Some(folder) = name.first() else { return layers.len() };
            let found = layers.iter().position(|layer| layer.contains(&folder.as_str()));
            found.unwrap_or_else(|| panic!("give the module {folder:?} a layer"))
        };
        let all = Crate::of(package);
        for name in all.0.keys().filter(|name| !name.is_empty()) {
            for import in all.imports(name) {
                let is_downward = import.first() == name.first() || layer(&import) > layer(name);
                assert!(is_downward, "in {package}, {name:?} → {import:?}");
            }
        }
    }
}

#[test]
fn only_the_datapath_uses_aya_and_the_engine_has_no_clock_io_thread_or_lock() {
    let user = Crate::of("shedder-user");
    let folders = |word| user.naming(word).map(|name| name[0].as_str()).collect::<BTreeSet<_>>();
    assert_eq!(folders("aya"), ["datapath"].into());
    for word in
        ["clock", "SystemTime", "Instant", "fs", "io", "log", "thread", "Mutex", "mpsc", "fastrand"]
    {
        assert!(!folders(word).contains("engine"), "the engine names {word}");
    }
}
