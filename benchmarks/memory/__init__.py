"""How much memory plans and libraries take, and how tightly the packer packs."""
