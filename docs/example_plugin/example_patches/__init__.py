"""This loads whenever compat_patches does, so it imports nothing else."""

from compat_patches import Patch, Range

PATCHES = (
    Patch(
        id="packaging.padded-names",
        symptom="InvalidName: name is invalid: ' Torch '",
        cause="canonicalize_name keeps the spaces around a name.",
        upstream="https://packaging.pypa.io/en/stable/utils.html",
        fixes={"packaging.utils": "padded_names:install"},
        probe="padded_names:probe",
        errors=("name is invalid: ' *'",),
        releases=Range("packaging", since="21.0"),
    ),
)
