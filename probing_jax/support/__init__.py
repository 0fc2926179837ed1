"""What every part needs: safe writing, versioned JSON, lists in messages and progress bars."""
